"""DocPrivacyBench (arXiv 2608.12911): paired fields that leak where an image gives no evidence."""

from trainables.benchmarks.docprivacy.benchmark import DocPrivacy

__all__ = ["DocPrivacy"]
