"""Other packages add engines through the classes in here."""
