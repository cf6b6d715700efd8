"""Files that users write and read: text, TOML, tables and charts."""
