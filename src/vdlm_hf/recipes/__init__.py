"""`vdlm train`: every stage in turn, from rows to a scored model in its folder."""
