"""Layer lists: their types, their parser and their builders."""
