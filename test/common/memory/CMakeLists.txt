tutti_test(memory tutti_memory)
