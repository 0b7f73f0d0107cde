"""Ports timm's ResNet-18 to Flax NNX, and runs it as loaded, folded and recalibrated.

    python -m experiments.resnet18

The weights, `timm/resnet18.a1_in1k` (Wightman et al., "ResNet strikes back", Apache 2.0), are
downloaded once from Hugging Face. PyTorch is not needed.
"""

from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jax_bn
from jax_bn.nnx import BatchNorm, recalibrate

Weights = Mapping[str, np.ndarray]


class ConvNorm(nnx.Module):
    """A convolution and its batch norm, from their names in a PyTorch state dict."""

    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        kernel = jnp.asarray(weights[f"{conv}.weight"]).transpose(2, 3, 1, 0)
        self.kernel, self.stride = nnx.Param(kernel), stride
        self.bias: nnx.Param | None = nnx.data(None)

        # PyTorch's momentum of 0.1, and its unbiased running variance.
        layer = BatchNorm(kernel.shape[-1], momentum=0.9, ddof=1, rngs=nnx.Rngs(0))
        params, state = jax_bn.from_torch(weights, f"{norm}.")
        nnx.update(layer, params._asdict() | {"mean": state.mean, "var": state.var})
        self.norm: BatchNorm | None = layer

    def __call__(self, x: jax.Array) -> jax.Array:
        padding = [(self.kernel.shape[0] // 2,) * 2] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, self.kernel[...], (self.stride,) * 2, padding, dimension_numbers=layout
        )
        x = x if self.bias is None else x + self.bias[...]
        return x if self.norm is None else self.norm(x)

    def fold(self) -> None:
        norm = self.norm
        assert norm is not None and norm.scale is not None and norm.bias is not None
        params = jax_bn.Params(norm.scale[...], norm.bias[...])
        state = jax_bn.State(norm.mean[...], norm.var[...], None)
        kernel, bias = jax_bn.fold(self.kernel[...], None, params, state, epsilon=norm.epsilon)
        self.kernel, self.bias, self.norm = nnx.Param(kernel), nnx.Param(bias), None


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        shrinks = f"{name}.downsample.0.weight" in weights
        self.first = ConvNorm(weights, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1)
        self.second = ConvNorm(weights, f"{name}.conv2", f"{name}.bn2")
        names = (f"{name}.downsample.0", f"{name}.downsample.1")
        self.shortcut = ConvNorm(weights, *names, 2) if shrinks else nnx.identity

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.shortcut(x) + self.second(nnx.relu(self.first(x))))


class ResNet18(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.stem = ConvNorm(weights, "conv1", "bn1", 2)
        names = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
        self.blocks = nnx.Sequential(*(Block(weights, name) for name in names))
        self.kernel = nnx.Param(jnp.asarray(weights["fc.weight"]).T)
        self.bias = nnx.Param(jnp.asarray(weights["fc.bias"]))
        self.eval()

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.blocks(x).mean((1, 2)) @ self.kernel[...] + self.bias[...]


def download() -> Weights:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def folded(model: ResNet18) -> ResNet18:
    """A copy of the model with no batch norm left in it."""
    copy = nnx.clone(model)
    for _, module in list(nnx.iter_modules(copy)):
        if isinstance(module, ConvNorm):
            module.fold()
    return copy


def crops(count: int, seed: int) -> np.ndarray:
    """Random 224-pixel crops of Matplotlib's sample photograph, scaled as for ImageNet."""
    path = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    photo = matplotlib.image.imread(path)[::2, ::2] / 255
    photo = ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    corners = np.random.default_rng(seed).integers(
        np.subtract(photo.shape[:2], 224), size=(count, 2)
    )
    return np.stack([photo[top : top + 224, left : left + 224] for top, left in corners])


def main() -> None:
    loaded = ResNet18(download())
    recalibrated = nnx.clone(loaded)
    recalibrate(recalibrated, (crops(8, seed) for seed in range(1, 5)))

    x, predict = crops(1, 0), nnx.jit(lambda model, x: model(x)[0])
    models = {"as loaded": loaded, "folded": folded(loaded), "recalibrated": recalibrated}
    logits = {name: predict(model, x) for name, model in models.items()}
    for name, values in logits.items():
        best, change = np.argsort(-values)[:3], abs(values - logits["as loaded"]).max()
        print(f"{name:>12}: ImageNet classes {best}, logits moved by at most {change:.1e}")
    print("Recalibrated on one photograph, the model forgets ImageNet: use your training data.")


if __name__ == "__main__":
    main()
