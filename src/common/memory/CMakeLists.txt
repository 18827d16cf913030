tutti_layer(memory tutti_base)
