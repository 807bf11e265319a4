# As in the metadata of those releases of JAX.
_LIBTPU_FOR_JAX = {"0.7.2": "==0.0.23", "0.10.2": "==0.0.42.*"}


def install(folder, **versions):
    """Metadata that stands in for these packages' own, once the folder leads the search path."""
    for name, version in versions.items():
        lines = [f"Name: {name}", f"Version: {version}"]
        if name == "jax" and version in _LIBTPU_FOR_JAX:
            lines += [f"Requires-Dist: jaxlib=={version}"]
            lines += [f'Requires-Dist: libtpu{_LIBTPU_FOR_JAX[version]}; extra == "tpu"']
        (folder / f"{name}-{version}.dist-info").mkdir(parents=True)
        (folder / f"{name}-{version}.dist-info/METADATA").write_text("\n".join(lines) + "\n")
    return folder
