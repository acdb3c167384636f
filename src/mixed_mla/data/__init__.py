"""What the data types rest on, and how the host reads them."""
