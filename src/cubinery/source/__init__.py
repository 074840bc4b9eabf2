"""The source language: printing a cubin as text, and reading that text. Internal."""

FORMAT_VERSION = 1
WORTH_STENCILS = 8000  # instructions. Fewer are not worth loading native code for
