"""The full MNIST and Fashion-MNIST, downloaded once into the user's cache."""

from pathlib import Path
from typing import NamedTuple

import pooch

from experiments.data import idx
from experiments.errors import InputError


class Source(NamedTuple):
    url: str
    md5: tuple[str, ...]  # As published, for the gzipped files in the order of idx.NAMES.


SOURCES = {
    "mnist": Source(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
    "fashion-mnist": Source(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
}


def fetch(name: str) -> Path:
    """The cache folder that holds the data set's IDX files, each checked against its checksum."""
    source, folder = SOURCES[name], pooch.os_cache("jax_bn") / name
    for stem, md5 in zip(idx.NAMES, source.md5, strict=True):
        file = f"{stem}.gz"
        try:
            pooch.retrieve(source.url + file, f"md5:{md5}", file, folder, progressbar=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"could not download {source.url}{file} ({error}). "
                "Put the four IDX files in a folder and pass --data FOLDER"
            ) from error
    return folder
