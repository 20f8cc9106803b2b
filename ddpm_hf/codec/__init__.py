"""The paper's progressive code (section 4.3) as a codec. Its files must keep to docs/codec-format.md."""
