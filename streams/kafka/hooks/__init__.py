"""Every use of a private part of Faust or aiokafka. Importing these modules changes neither library."""
