tutti_test(schedule tutti_schedule)
