tutti_test(support tutti_support)
