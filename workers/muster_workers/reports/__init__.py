"""`report.html`. A kind says what to show, as blocks of plain data, and the scheduler renders them."""
