"""sbx sandboxes for Inspect AI: `sandbox="sbx"`, or `("sbx", SbxConfig(pool=...))`."""

from .config import SbxConfig
from .environment import SbxEnvironment

__all__ = ["SbxConfig", "SbxEnvironment"]
