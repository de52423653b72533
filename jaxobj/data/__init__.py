"""Features: reading arrays and tables, and binning them."""
