"""`xfer erase`: removes documents, or applies the mask, in the stored partitions of an export."""
