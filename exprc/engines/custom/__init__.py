"""Other packages add an engine by subclassing `CustomEngine`, which hands them each graph as a list of `Step`s."""
