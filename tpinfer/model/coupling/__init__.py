"""All that tpinfer assumes about the insides of Transformers. Look here first after an upgrade."""
