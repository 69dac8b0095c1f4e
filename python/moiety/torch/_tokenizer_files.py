"""A model folder's tokenizer and chat template files, which are saved along with its weights."""

import zlib
from pathlib import Path

Files = dict[str, bytes]  # by their path within the folder

_PATTERNS = (
    *("tokenizer*", "tokenization_*.py", "special_tokens_map.json", "added_tokens.json"),
    *("vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "tekken*.json"),
    *("chat_template*", "additional_chat_templates/**/*"),
    "*processor_config.json",  # how a multimodal model prepares images and videos
)


def read_tokenizer_files(folder: Path) -> Files:
    paths = {path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file()}
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(paths)}


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def checksums_of(files: Files) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}


def files_to_save(model_files: Files, existing: Files, copied_before: dict[str, int]) -> Files:
    """The model's files replace those that an earlier save copied, but never the user's files.

    If the user has saved a tokenizer there, none of the model's files is mixed into it.
    """
    checksums = checksums_of(existing)
    users = {
        name: content
        for name, content in existing.items()
        if checksums[name] != copied_before.get(name) and content != model_files.get(name)
    }
    if users.keys() & {"tokenizer.json", "tokenizer_config.json", "tokenizer.model"}:
        return existing
    return model_files | users
