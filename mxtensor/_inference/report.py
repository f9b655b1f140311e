"""A path that stored pickles name."""

from mxtensor._quantization.report import ConvertedWeight, Report

__all__ = ["ConvertedWeight", "Report"]
