"""The layouts of documents on disk, one file each."""

from trainables.data.readers.base import DocumentReader, read_documents

__all__ = ["DocumentReader", "read_documents"]
