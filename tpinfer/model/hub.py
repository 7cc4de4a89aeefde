"""Finds a model's files, in a folder or on the hub, and fetches settings apart from weights."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    build_hf_headers,
    disable_progress_bars,
    enable_progress_bars,
    http_backoff,
)

from tpinfer import log
from tpinfer.errors import InputError, TpinferError, first_line

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SETTINGS = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    #: The commit that the settings came from, which the weights must come from too. None for a local folder.
    commit: str | None = None
    #: Where the tokenizer is, if it is not the model's own.
    tokenizer_folder: Path | None = None
    #: The cache's note of where the branch stands, if that is to move to `commit` once the weights are there.
    held_ref: Path | None = None

    def weight_files(self) -> list[Path]:
        if (self.folder / SINGLE).exists() or not (self.folder / INDEX).exists():  # an index beside it is stale
            return [self.folder / SINGLE]
        try:
            names = json.loads((self.folder / INDEX).read_bytes())["weight_map"].values()
        except (ValueError, KeyError, RecursionError) as error:
            raise InputError(f"{self.folder / INDEX} is not an index of weights: {error}.") from None
        return [self.folder / name for name in sorted(set(names))]

    def identity(self) -> str:
        """The commit or, for a folder, a digest of the config and of samples from all through the weights."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for path in filter(Path.exists, self.weight_files()):
            with open(path, "rb") as file:
                for step in range(64):
                    digest.update(os.pread(file.fileno(), 4096, path.stat().st_size * step // 64))
        return digest.hexdigest()[:16]

    def has_weights(self) -> bool:
        return all(path.exists() for path in self.weight_files())


def fetch_settings(name: str, revision: str | None, with_code: bool, tokenizer: str | None = None) -> ModelFiles:
    """Everything but the weights: a few megabytes, enough to check and plan a job."""
    files = _find(name, revision, with_code)
    if not (files.folder / "config.json").exists():
        raise InputError(f"{name} has no config.json, so it is not a Transformers model.")
    if tokenizer in (None, name):
        return files
    return replace(files, tokenizer_folder=_find(str(tokenizer), None, with_code).folder)


def _find(name: str, revision: str | None, with_code: bool) -> ModelFiles:
    folder = Path(os.path.expanduser(name))
    if folder.exists() or name.startswith(("/", ".", "~")):
        if not folder.is_dir():
            raise InputError(f"Model folder {name} {'is a file' if folder.exists() else 'does not exist'}.")
        return ModelFiles(name, folder)
    earlier = _cached(name, revision)
    folder = _download(name, revision, [*SETTINGS, "*.py"] if with_code else SETTINGS, bars=False)
    files = ModelFiles(name, folder, folder.name)
    ref = folder.parents[1] / "refs" / (revision or "main")
    if (
        earlier
        and earlier.commit != files.commit
        and earlier.has_weights()
        and not files.has_weights()
        and ref.exists()
    ):
        # The branch has moved. Until the new weights are here, a run with no network should find the old ones.
        with suppress(OSError):
            ref.write_text(str(earlier.commit))
        return replace(files, held_ref=ref)
    return files


def _cached(name: str, revision: str | None) -> ModelFiles | None:
    with suppress(errors.HFValidationError):
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return ModelFiles(name, Path(config).parent, Path(config).parent.name)
    return None


def fetch_weights(files: ModelFiles) -> None:
    if files.commit and not files.has_weights():
        log.note(f"Downloading the weights of {files.name}")
        _download(files.name, files.commit, [SINGLE, INDEX], log.shows_bars())
        if not files.has_weights():
            names = [str(path.relative_to(files.folder)) for path in files.weight_files()]
            _download(files.name, files.commit, names, log.shows_bars())
    for path in files.weight_files():
        if not path.exists():
            raise InputError(f"{files.name} has no {path.name}. tpinfer reads weights in safetensors files.")
    if files.held_ref:
        with suppress(OSError):
            files.held_ref.write_text(str(files.commit))


def _download(name: str, revision: str | None, patterns: list[str], bars: bool) -> Path:
    hide = not bars and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        return _snapshot(name, revision, patterns)
    except errors.GatedRepoError:
        raise InputError(
            f"Model {name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"Model {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"Model {name} is neither a folder nor on the hub. If it is private, run `hf auth login`."
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise InputError(
            f"Model {name} is not a folder or in the cache, and the hub did not serve it: {cause}."
        ) from None
    except OSError as error:
        raise TpinferError(f"Model {name} could not be downloaded: {first_line(error)}.") from None
    finally:
        if hide:
            enable_progress_bars()


def _snapshot(name: str, revision: str | None, patterns: list[str], retries: int = 2) -> Path:
    """The library retries each file, but not the two calls that list them. Its own back-off waits those out."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if not retries or not isinstance(refusal, errors.HfHubHTTPError) or refusal.response.status_code not in BUSY:
            raise
        log.note(f"The hub answered {refusal.response.status_code}. Trying again.")
        http_backoff("GET", str(refusal.response.url), headers=build_hf_headers())
    return _snapshot(name, revision, patterns, retries - 1)
