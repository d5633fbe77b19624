"""Downloading the files of a Hugging Face repository into the Hugging Face cache."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scnnbench.errors import InputError
from scnnbench.models.hub.libraries import require_library

_WEIGHTS_NAME = "model.safetensors"
_SHARD_INDEX_NAME = "model.safetensors.index.json"
_MAX_TIMEOUT_S = 2**31 // 1000  # a longer timeout overflows in poll(), which takes milliseconds


@dataclass(frozen=True)
class Repository:
    """One commit of a repository."""

    id: str  # owner/name
    commit: str
    directory: Path  # the commit's snapshot in the cache
    config: dict[str, Any]  # config.json

    @property
    def library(self) -> str:
        """The package that builds the model."""
        return "timm" if "architecture" in self.config else "transformers"

    def download_file(self, name: str) -> Path | None:
        """Return the file's path in the cache, or None if the commit has no such file."""
        return _download_file(self.id, self.commit, name)

    def download_weights(self) -> None:
        """Download the safetensors weights into `directory`. Pickles are never downloaded."""
        is_sharded = (self.directory / _SHARD_INDEX_NAME).is_file()
        if not is_sharded and self.download_file(_WEIGHTS_NAME):
            return
        index_path = None if self.library == "timm" else self.download_file(_SHARD_INDEX_NAME)
        names = set(_read_json(index_path).get("weight_map", {}).values()) if index_path else ()
        if not names or not all(
            name.endswith(".safetensors") and self.download_file(name) for name in names
        ):
            raise InputError(
                f"hf:{self.id} has no {_WEIGHTS_NAME}, and loading a pickle could run code. Select "
                f"a revision that has one, as in hf:{self.id}@refs/pr/1, or download its "
                "checkpoint and pass it as --weights."
            )


def open_repository(repository_id: str, revision: str | None) -> Repository:
    """Read a repository's config.json.

    Args:
        repository_id: `owner/name`.
        revision: A branch, tag or commit; None for the default branch. A commit that is in the
            cache needs no network, and the others fall back to the cache without one.

    Returns:
        The repository at the commit that `revision` names.

    Raises:
        InputError: The repository is unavailable, or its library is not installed.
    """
    require_library("huggingface_hub", f"hf:{repository_id}")
    path = _download_file(repository_id, revision, "config.json")
    if path is None:
        raise InputError(
            f"hf:{repository_id} has no config.json, so it is not a timm or transformers model."
        )
    repository = Repository(repository_id, path.parent.name, path.parent, _read_json(path))
    require_library(repository.library, f"hf:{repository_id}")
    return repository


def _download_file(repository_id: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import (
        _CACHED_NO_EXIST,
        constants,
        errors,
        hf_hub_download,
        try_to_load_from_cache,
    )

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    try:
        return Path(hf_hub_download(repository_id, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(repository_id, name, revision=revision) is _CACHED_NO_EXIST:
            return None
        raise InputError(
            f"Cannot download {name} of hf:{repository_id}, and it is not in the cache "
            f"({_summarize_error(error.__cause__ or error)}). Check the name and the network "
            "connection, and unset HF_HUB_OFFLINE. To work offline, run the command once on a "
            "connected machine and copy its cache (HF_HOME, by default ~/.cache/huggingface)."
        ) from None
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise InputError(
            f"hf:{repository_id} is gated. Request access on its page, and run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"There is no Hugging Face repository {repository_id}. Check its spelling. If it is "
            "private, run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"hf:{repository_id} has no revision '{revision}'.") from None
    except Exception as error:  # an invalid name, a full disk, or an error of the HTTP client
        raise InputError(
            f"Cannot download {name} of hf:{repository_id}: {_summarize_error(error)}."
        ) from None


def _summarize_error(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object.") from None
