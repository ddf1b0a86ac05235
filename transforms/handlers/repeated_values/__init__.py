"""Second derivatives of svd, eigh and eig where values repeat; see NOTE [ Repeated values ]."""
