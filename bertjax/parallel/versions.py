"""Which JAX goes with which libtpu. It reads only package metadata, since loading a wrong libtpu can crash."""

import shlex
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

KNOWN_GOOD = {"jax": "0.10.2", "libtpu": "0.0.42.1"}
# Libraries that are as old as a JAX may use what a newer one has dropped.
_COMPANIONS = {"jaxlib": "0.10.2", "flax": "0.12.8", "optax": "0.2.9", "orbax-checkpoint": "0.12.13"}
REQUIREMENTS = [f"{name}=={version}" for name, version in (KNOWN_GOOD | _COMPANIONS).items()]


def installed(package: str) -> str | None:
    """Return the package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_known_good() -> bool:
    """Say whether JAX and libtpu are the pair that is known to work."""
    return all(installed(package) == version for package, version in KNOWN_GOOD.items())


def version_problem() -> str | None:
    """For a libtpu that is not the one JAX requires, return a line that ends in the command that mends it."""
    libtpu = installed("libtpu")
    required = _required_libtpu()
    if not libtpu or not required or required.specifier.contains(libtpu, prereleases=True):
        return None
    requirement = f"libtpu{required.specifier}"
    pair = f"with jax {installed('jax')} and libtpu {libtpu}"
    problem = f"{pair}, the TPU kernels may be refused, as this JAX requires {requirement}"
    return f"{problem}; run `pip install {shlex.quote(requirement)}`, or {remedy()}"


def has_newer_libtpu() -> bool:
    """Say whether libtpu is ahead of what JAX requires. Pallas refuses only one that is behind."""
    libtpu = installed("libtpu")
    required = _required_libtpu()
    if not libtpu or not required:
        return False
    return all(Version(libtpu) > Version(bound.version.removesuffix(".*")) for bound in required.specifier)


def remedy() -> str:
    """Return the advice that installs the versions that are known to work."""
    return f"for versions that are known to work, run: pip install {shlex.join(REQUIREMENTS)}"


def _required_libtpu() -> Requirement | None:
    """Return what the installed JAX's `tpu` extra asks for."""
    listed = metadata.requires("jax") if installed("jax") else None
    for requirement in map(Requirement, listed or ()):
        if requirement.name == "libtpu" and (not requirement.marker or requirement.marker.evaluate({"extra": "tpu"})):
            return requirement
    return None
