"""Times jaxops beside its peers. Run `python -m bench --help`."""
