"""The sizes past which input is refused or cut. docs/limits.md states them."""

NAME_LENGTH = 191
ARGUMENT_BYTES = 1024 * 1024
ARGUMENT_DEPTH = 64
ERROR_LENGTH = 32_000
CONCURRENCY = 256
RETRIES = 1000
REQUEST_BYTES = 64 * 1024
