"""GPT-2 on jtile's layers, from its public weights."""
