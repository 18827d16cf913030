tutti_test(verbs tutti_transport)
