"""The sizes to which short prompts and chunks are padded, so that a few CUDA graphs serve all."""

TOKEN_BUCKETS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048)
_MAX_TOKENS, _MAX_WIDE_TOKENS, _MIN_WIDE = 2048, 1024, 3072


def max_captured_tokens(width: int) -> int:
    """Returns the most over all rows. A graph holds its activations, and wide GEMMs soon outlast their launches."""
    return _MAX_TOKENS if width < _MIN_WIDE else _MAX_WIDE_TOKENS
