"""Everything that needs torch or decodes an image. Run it as `python -m training`.

The trainer's flags and files are public; these modules are internal.
"""
