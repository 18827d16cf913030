tutti_layer(schedule tutti_base)
