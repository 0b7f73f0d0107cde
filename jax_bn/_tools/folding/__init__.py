"""`folded`: moves per-feature scales onto the kernels next to them, in any traced function.

`transform` is the public function. The rest runs in this order:

1. `tracing` traces a call, with the help of `arguments` and `constants`, into a flat `program`.
2. `sites` works out which of its values are known ahead of the call.
3. `chains` finds the scales and shifts around each product, with the help of `elements`.
4. `plan` chooses those that are safe to fold, and `weights` does their arithmetic.
5. `rewrite` and `bodies` put the folded steps into the program.

`explain` reports on a plan. `fusion` uses the same chains to fold a model's variables for good.
"""

from jax_bn._tools.folding.transform import folded

__all__ = ["folded"]
