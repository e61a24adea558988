"""Operations on an existing corpus: annotate, describe, extract, rebuild and verify."""
