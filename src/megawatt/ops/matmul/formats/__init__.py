"""The formats in which a matmul's weight may be stored."""
