tutti_test(api tutti_support tutti_api)
