"""Train ResNet-50 on a GPU fleet with the "ImageNet in 18 minutes" recipe.

The public interface is the command line, the trainer's flags, the JSON output and the file
formats. Every Python module here is internal, and may change in any release.
"""

__version__ = "0.1.0"
