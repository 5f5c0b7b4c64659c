"""Parsing of dates, times, time zones and durations in common text formats."""

import polars as pl

ZONE_HOURS = {
    **dict.fromkeys(["z", "ut", "utc", "gmt", "wet"], 0.0),
    **{"est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "adt": -3},
    **{"akst": -9, "akdt": -8, "hst": -10, "hdt": -9, "nst": -3.5, "ndt": -2.5},
    **{"brt": -3, "brst": -2, "art": -3, "clt": -4, "clst": -3, "cot": -5, "pet": -5},
    **{"west": 1, "bst": 1, "cet": 1, "cest": 2, "met": 1, "mest": 2, "mez": 1, "mesz": 2},
    **{"eet": 2, "eest": 3, "msk": 3, "trt": 3, "idt": 3},
    **{"wat": 1, "cat": 2, "sast": 2, "eat": 3},
    **{"pkt": 5, "npt": 5.75, "ict": 7, "wib": 7, "wita": 8, "wit": 9},
    **{"hkt": 8, "sgt": 8, "myt": 8, "pht": 8, "jst": 9, "kst": 9},
    **{"awst": 8, "acst": 9.5, "acdt": 10.5, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13},
}
NORTH_AMERICAN = ["est", "edt", "cdt", "mst", "mdt", "pst", "pdt", "adt", "et", "ct", "mt", "pt"]
# CST and AST also exist in Asia, so they apply only if the column has a North American zone.
NORTH_AMERICAN_HOURS = {"cst": -6.0, "ast": -4.0}
# These follow daylight saving time.
ZONE_CITIES = {"et": "New_York", "ct": "Chicago", "mt": "Denver", "pt": "Los_Angeles"}
IANA_ZONES = {name: f"America/{city}" for name, city in ZONE_CITIES.items()}
ZONE_NAME = "|".join(["[a-z]{1,3}t", *(name for name in ZONE_HOURS if not name.endswith("t"))])
TIME = (
    r"(?:(?:t|,? +)(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))?"
    r" ?(?<meridiem>[ap]m)?"
    r" ?(?:(?:utc|gmt)?(?<sign>[-+])(?<zone_hour>\d\d?):?(?<zone_minute>\d\d)?)?"
    rf" ?\(?(?<zone>{ZONE_NAME})?\)?)?$"
)
MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
DATE_PATTERNS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d-[01]\d",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d",
    rf"\d\d?(?:st|nd|rd|th|\.)?[- ]?{MONTH},?[- ]?\d\d(?:\d\d)?",
    rf"{MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{4}}",
    rf"(?:{MONTH}[- ]|[01]?\d/)(?:19|20)\d\d",
    r"\d{4}[年년] ?\d\d?[月월] ?\d\d?[日일]",
)
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
DATE = rf"(?i)^{WEEKDAY}(?<day>{'|'.join(DATE_PATTERNS)}){TIME}"
# `Wed Jan 31 09:30:00 EST 2024`, as Unix's `date` and Java write it.
YEAR_LAST = rf"(?i)^{WEEKDAY}({MONTH}) +(\d\d?) (\d\d:\d\d:\d\d(?: \S+)?) (\d{{4}})$"
QUARTER_MONTHS = {"Q1": "-01", "Q2": "-04", "Q3": "-07", "Q4": "-10"}
DATE_ORDERS = {"day-first": "%d %m", "month-first": "%m %d"}

DAY = 86_400
YEAR = 365.2425 * DAY
UNIT_SECONDS = {"weeks": 7 * DAY, "days": DAY, "hours": 3_600, "minutes": 60, "seconds": 1.0}
UNIT_SECONDS |= {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
AMOUNT = r"[-+]?[0-9]+(?:\.[0-9]+)?"
CLOCK = r"(?<hours>[0-9]+):(?<minutes>[0-5][0-9]):(?<seconds>[0-5][0-9](?:\.[0-9]+)?)"
ISO_8601 = (
    rf"^(?<sign>-)?P(?:(?<weeks>{AMOUNT})W)?(?:(?<days>{AMOUNT})D)?"
    rf"(?:T(?:(?<hours>{AMOUNT})H)?(?:(?<minutes>{AMOUNT})M)?(?:(?<seconds>{AMOUNT})S)?)?$"
)
# In `-1 days +23:00:00` and `-1 day, 23:00:00`, only the days are negative.
DAYS_AND_CLOCK = rf"^(?:(?<days>{AMOUNT}) days?,? \+?|(?<sign>-))?{CLOCK}$"
UNIT_SUFFIXES = [
    *(f"(?:{word}),?" for word in ("weeks?|w", "days?|d", "hours?|hrs?|h", "minutes?|mins?|m")),
    *("(?:seconds?|secs?|s),?", "ms", "[uµμ]s", "ns"),
]
UNIT_WORDS = "".join(map(f"(?:(?<{{}}>{AMOUNT}) ?{{}} ?)?".format, UNIT_SECONDS, UNIT_SUFFIXES))
# `5 m` and `3 h` alone are numbers with a unit, and `8:30:00` alone is a time of day.
UNAMBIGUOUS_DURATION = (
    r"^-?P(T|[-+]?[0-9.]+[WD]$|[-+]?[0-9]+DT)"
    r"|[0-9] (days|weeks?|hours?|minutes?|mins|seconds?|secs)\b"
    r"|[0-9] day,|^-?[0-9]+[dhms] -?[0-9]+(h|m|s|ms|µs|ns)\b"
)
SAMPLE_ROWS = 1_000


def is_date(text: pl.Series) -> pl.Series:
    return text.str.contains(DATE) | text.str.contains(YEAR_LAST)


def parse_dates(text: pl.Series, convert_zones: bool = True) -> dict[str, pl.Series]:
    """Parse `text` as Unix timestamps in seconds, once for each of `DATE_ORDERS`.

    A result is null for an invalid date, and NaN for an ambiguous or unknown time zone.
    """
    if text.str.contains(r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$").all():  # Fast path for ISO 8601 dates.
        dates = text.str.to_date("%Y-%m-%d", strict=False)
        return dict.fromkeys(DATE_ORDERS, dates.cast(pl.Float64) * DAY)
    text = _convert_periods(text).str.replace(YEAR_LAST, "${1} ${2} ${4} ${3}")
    fields = text.str.to_lowercase().str.extract_groups(DATE).struct.unnest()
    day = (
        pl.col("day")
        .str.replace(r"(\d)(?:st|nd|rd|th)", "${1}")
        .str.replace(r"([a-z]{3})[a-z]*", " ${1} ")
        .str.replace_all(r"[-/., 年月日년월일]+", " ")
        .str.strip_chars()
        .str.replace(r"^(\d{4} \d\d)$", "${1} 01")
        .str.replace(r"^(\d\d?) (\d{4})$", "${2} ${1} 01")
        .str.replace(r"^([a-z]+ \d{4})$", "01 ${1}")
    )
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(name).fill_null("0").cast(pl.Float64, strict=False)  # Null for non-ASCII digits.
        for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    is_pm, sign = pl.col("meridiem") == "pm", pl.col("sign")
    hour = pl.when(is_pm.is_null()).then(hour).otherwise(hour % 12 + 12 * is_pm)
    offset = (zone_hour * 60 + zone_minute) * pl.when(sign == "-").then(-1).otherwise(1)
    time = (hour * 60 + minute - offset) * 60 + second
    fields = fields.select(day, time=time, zone=pl.when(sign.is_null()).then("zone"))

    timestamps = {}
    for name, order in DATE_ORDERS.items():
        formats = [(r"^\d{4}", "%Y %m %d")]
        for pattern, year in (r" \d{4}$", "%Y"), (r"^\d\d? \w+ \d\d$", "%y"):
            formats += [(pattern, f"{start} {year}") for start in (order, "%d %b", "%b %d")]
        date = pl.coalesce(
            pl.when(pl.col("day").str.contains(pattern)).then("day").str.to_date(spec, strict=False)
            for pattern, spec in formats
        )
        seconds = fields.select(date.dt.epoch("s") + pl.col("time")).to_series()
        if convert_zones and fields["zone"].count():
            seconds -= _get_zone_offsets(fields["zone"], seconds).fill_null(float("nan"))
        timestamps[name] = seconds
    return timestamps


def _convert_periods(text: pl.Series) -> pl.Series:
    """Replace pandas periods such as `2024Q3` or `2024-07-01/2024-07-07` by their start."""
    if text.drop_nulls().head(1).str.contains(r"^\d{4}Q[1-4]$").any():
        return text.str.replace_many(QUARTER_MONTHS)
    return text.str.replace(r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", "${1}")


def _get_zone_offsets(zones: pl.Series, local_seconds: pl.Series) -> pl.Series:
    """Return the UTC offsets of `zones` in seconds: 0 if absent, null if ambiguous or unknown."""
    hours = ZONE_HOURS | (NORTH_AMERICAN_HOURS if zones.is_in(NORTH_AMERICAN).any() else {})
    zones = zones.fill_null("z")
    offsets = 3_600 * zones.replace_strict(hours, default=None, return_dtype=pl.Float64)
    for name in IANA_ZONES.keys() & set(zones.unique()):
        local = (local_seconds * 1_000).cast(pl.Int64).cast(pl.Datetime("ms"))
        zoned = local.dt.replace_time_zone(IANA_ZONES[name], ambiguous="null", non_existent="null")
        regional = (local.dt.epoch("ms") - zoned.dt.epoch("ms")) / 1_000
        offsets = regional.zip_with(zones.eq_missing(name), offsets)
    return offsets


def parse_durations(text: pl.Series, *, is_expected: bool = False) -> pl.Series | None:
    """Parse `text` as seconds, with null if invalid. Return None unless most values are valid."""
    sample = text.drop_nulls().head(SAMPLE_ROWS)
    if not (is_expected or sample.str.contains(UNAMBIGUOUS_DURATION).any()):
        return None
    seconds = pl.Series(text.name, dtype=pl.Float64).extend_constant(None, len(text))
    for pattern in DAYS_AND_CLOCK, ISO_8601, f"^{UNIT_WORDS}$":
        if seconds.count() < text.count():
            seconds = seconds.fill_null(_sum_units(text, pattern))
    return seconds if 2 * seconds.count() > text.count() else None


def _sum_units(text: pl.Series, pattern: str) -> pl.Series:
    fields = text.str.extract_groups(pattern).struct.unnest()
    units = [unit for unit in UNIT_SECONDS if unit in fields]
    amounts = [pl.col(unit).cast(pl.Float64) * UNIT_SECONDS[unit] for unit in units]
    total = pl.sum_horizontal(amounts)
    if "sign" in fields:
        total = pl.when(pl.col("sign").is_null()).then(total).otherwise(-total)
    return fields.select(pl.when(pl.coalesce(amounts).is_not_null()).then(total)).to_series()
