"""Write corpora in the formats of other tools: Lhotse, NeMo, Hugging Face `datasets` and WebDataset."""
