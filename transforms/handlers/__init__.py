"""Makes single features of torch, such as indexing and buffers, work under the transforms."""
