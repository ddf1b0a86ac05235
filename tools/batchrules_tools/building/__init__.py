"""The build: from the series to a wheel."""
