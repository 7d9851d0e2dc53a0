"""The values that a traced function works on: proxies, the objects that it has made, and ways to look into both."""
