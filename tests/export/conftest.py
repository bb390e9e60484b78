import os
from functools import partial

import pytest
from export import runtimes


@pytest.fixture(scope="session")
def engines():
    """By dialect. `scripts/engines` names a PostgreSQL server, and has installed Spark too."""
    found = {"duckdb": runtimes.duckdb}
    if not (server := os.environ.get("DERAND_TEST_POSTGRES")):
        yield found
        return
    import psycopg
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": "local[1]",
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # for a short life
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.codegen.wholeStage": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with (
        SparkSession.builder.config(map=settings).getOrCreate() as spark,
        psycopg.connect(server, options="-c TimeZone=UTC") as postgres,
    ):
        yield found | {
            "spark": partial(runtimes.spark, spark),
            "postgres": partial(runtimes.postgres, postgres),
        }
