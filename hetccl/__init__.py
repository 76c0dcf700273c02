"""Collectives that let NVIDIA, AMD and Ascend devices train one model together."""

import pkgutil

# Run from a checkout, this folder would otherwise hide the installed subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)
