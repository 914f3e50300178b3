"""The release under test, for the few things that an older one cannot do."""

from importlib.metadata import version
from importlib.util import find_spec

from packaging.version import Version

#: Empty where DeepSpeed is not installed, and the live tests are skipped.
DEEPSPEED = Version(version("deepspeed")).release if find_spec("deepspeed") else ()
