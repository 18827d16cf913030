tutti_add_folders()
