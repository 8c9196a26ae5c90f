"""Which files of a folder may go into the one to ship: no secret, and nothing from outside."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

_HARMLESS_HIDDEN = (".gitattributes", ".gitignore", ".nojekyll")
_SECRET_NAME = re.compile(
    r"""(?ix)
      .*\.(env|p12|pfx|jks|keystore|ppk|kdbx)
    | (.*[-_.])?  # such as openai_api_key.txt, but not tokens.txt or added_tokens.json
      ( credentials? | secrets? | passwords? | client_secret.* | service[-_]account.*
      | (api|access|secret|private)[-_]?keys? | (hf|api|access|auth|refresh)[-_]?tokens? )
      (\.(json|ya?ml|toml|ini|cfg|conf|properties|csv|txt))?
    | token | stored_tokens | kaggle\.json | _netrc
    """
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)")
_KEY_FILE_BYTES = 1 << 14  # a larger file, such as a vocabulary, may only quote such a line


def why_not_copied(path: Path, folder: Path) -> str | None:
    """The reason to leave a file behind, if there is one. A link is judged by its target too."""
    if leads_outside(path, folder):
        return "it is a link that leads out of the folder; put the file itself there to ship it"
    names = [path.name]
    real, root = Path(os.path.realpath(path)), folder.resolve()
    if real.is_relative_to(root) and real.relative_to(root).parts[:2] != (".git", "annex"):
        names += real.relative_to(root).parts
    if any(name.startswith(".") and name not in _HARMLESS_HIDDEN for name in names):
        return "a hidden file may hold secrets; copy it yourself if it is to ship"
    if any(_SECRET_NAME.fullmatch(name) for name in (*names, real.name)) or _holds_a_key(path):
        return "it looks like a secret; copy it yourself if it is to ship"
    return None


def leads_outside(path: Path, folder: Path) -> bool:
    """Whether a file is elsewhere. The blobs of a Hugging Face snapshot count as its own."""
    real, root = Path(os.path.realpath(path)), folder.resolve()
    homes = [root]
    for snapshots in (parent for parent in root.parents if parent.name == "snapshots"):
        # A repository's blob may be a link in turn, to those that the whole cache shares.
        homes += [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return not any(real.is_relative_to(os.path.realpath(home)) for home in homes)


def _holds_a_key(path: Path) -> bool:
    with suppress(OSError):  # the copy will say that it cannot be read
        if path.stat().st_size <= _KEY_FILE_BYTES:
            return _PRIVATE_KEY.search(path.read_bytes()) is not None
    return False
