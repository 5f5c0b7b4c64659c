"""Inference on the table and column names of well-known schemas, with generated values.

A column is `NAME!` (the primary key), `NAME>TABLE` (a foreign key), `NAME@` (the time column),
`NAME~` (a later date), `NAME=` (a constant date), or else small integers. A table's row count
follows its name.
"""

import re

import numpy as np
import polars as pl
import pytest

import khop

SCHEMAS = {
    "northwind": """
        Categories 8: CategoryID! CategoryName
        Suppliers 29: SupplierID! Region PostalCode
        Shippers 3: ShipperID! Phone
        Region 4: RegionID! RegionDescription
        Territories 53: TerritoryID! RegionID>Region
        Customers 91: CustomerID! Region PostalCode
        Employees 9: EmployeeID! BirthDate~ HireDate@ Extension ReportsTo>Employees
        EmployeeTerritories 49: EmployeeID>Employees TerritoryID>Territories
        Products 77: ProductID! SupplierID>Suppliers CategoryID>Categories UnitsOnOrder
        Orders 200: OrderID! CustomerID>Customers EmployeeID>Employees OrderDate@ RequiredDate~
            ShippedDate~ ShipVia>Shippers ShipRegion ShipPostalCode
        Order_Details 400: OrderID>Orders ProductID>Products Quantity""",
    "sakila": """
        actor 50: actor_id! last_update=
        country 9: country_id! country last_update=
        city 30: city_id! country_id>country last_update=
        address 70: address_id! address city_id>city postal_code last_update=
        language 6: language_id! last_update=
        film 60: film_id! release_year language_id>language original_language_id>language
            rental_duration rental_rate last_update=
        film_actor 200: actor_id>actor film_id>film last_update=
        staff 2: staff_id! address_id>address store_id>store last_update=
        store 2: store_id! manager_staff_id>staff address_id>address last_update=
        customer 60: customer_id! store_id>store address_id>address create_date@ last_update=
        inventory 150: inventory_id! film_id>film store_id>store last_update=
        rental 300: rental_id! rental_date@ inventory_id>inventory customer_id>customer
            return_date~ staff_id>staff last_update=
        payment 300: payment_id! customer_id>customer rental_id>rental payment_date@""",
    "olist": """
        olist_customers_dataset 200: customer_id! customer_unique_id customer_zip_code_prefix
        olist_sellers_dataset 20: seller_id! seller_zip_code_prefix
        olist_products_dataset 50: product_id! product_photos_qty product_name_lenght
        olist_orders_dataset 200: order_id! customer_id>olist_customers_dataset order_status
            order_purchase_timestamp@ order_approved_at~ order_delivered_carrier_date~
            order_delivered_customer_date~ order_estimated_delivery_date~
        olist_order_items_dataset 300: order_id>olist_orders_dataset order_item_id
            product_id>olist_products_dataset seller_id>olist_sellers_dataset shipping_limit_date~
        olist_order_payments_dataset 250: order_id>olist_orders_dataset payment_sequential
        olist_order_reviews_dataset 150: review_id order_id>olist_orders_dataset review_score
            review_creation_date@ review_answer_timestamp~""",
    "rails": """
        accounts 20: id! owner_id>users trial_ends_at~ created_at@ updated_at~ deleted_at~
        users 60: id! account_id>accounts sign_in_count current_sign_in_at~ last_sign_in_at~
            confirmed_at~ remember_created_at~ reset_password_sent_at~ invitation_created_at~
            invited_by_id>users created_at@ updated_at~
        plans 3: id! created_at@ updated_at~
        subscriptions 30: id! account_id>accounts plan_id>plans
            current_period_start~ canceled_at~ created_at@ updated_at~
        posts 100: id! author_id>users comments_count published_at~ created_at@ updated_at~
        comments 200: id! post_id>posts user_id>users parent_id>comments created_at@
        invoices 90: id! account_id>accounts invoice_date@ due_date~ paid_at~ created_at=
        complaints 90: id! user_id>users completed_at~ created_at@
        tickets 80: id! user_id>users assignee_id>users first_response_at~ created_at@""",
    "django": """
        auth_user 60: id! last_login~ is_staff date_joined@
        accounts_profile 50: user_id!auth_user modified~
        auth_group 4: id! name
        auth_user_groups 70: id! user_id>auth_user group_id>auth_group
        django_content_type 12: id! model
        django_admin_log 40: id! action_time@ object_id content_type_id>django_content_type
            user_id>auth_user
        django_session 30: session_key! expire_date~
        shop_category 8: id! parent_id>shop_category
        shop_product 40: id! category_id>shop_category created@ modified~
        shop_order 200: id! user_id>auth_user created@ modified~
        shop_orderitem 400: id! order_id>shop_order product_id>shop_product quantity
        shop_refund 20: id! order_item_id>shop_orderitem modified@""",
    "tpch": """
        region 5: r_regionkey! r_name
        nation 25: n_nationkey! n_regionkey>region
        part 50: p_partkey! p_size
        supplier 10: s_suppkey! s_nationkey>nation
        customer 40: c_custkey! c_nationkey>nation
        orders 200: o_orderkey! o_custkey>customer o_orderdate@ o_clerk o_shippriority
        lineitem 500: l_orderkey>orders l_partkey>part l_suppkey>supplier l_linenumber""",
    "mimic": """
        patients 50: row_id! subject_id! dob~ dod~
        admissions 90: row_id! subject_id>patients admittime@ dischtime~ deathtime~ edregtime~""",
    "crm": """
        customers 50: customer_id! contract_renewal_date~ last_order_date~
        members 50: member_id! first_purchase_date~ signup_date@
        leads 50: lead_id! won_at~ lost_at~
        subscribers 50: subscriber_id! unsubscribed_at~
        loans 50: loan_id! default_date~ maturity_date~ origination_date@
        deals 90: deal_id! customer_id>customers closed_at@
        deal_lines 200: deal_id>deals quantity""",
}
COLUMN = re.compile(r"(\w+)([!@~=>]?)(\w*)")


def generate_tables(text):
    """Return the tables that `text` describes, and each one's time column and foreign keys."""
    rng = np.random.default_rng(0)
    entries = re.findall(r"(\w+) (\d+): (.*?)(?=\w+ \d+:|\Z)", text, re.DOTALL)
    row_counts = {name: int(count) for name, count, _ in entries}
    tables, expected = {}, {}
    for name, _, columns in entries:
        count, values, time_column, foreign_keys = row_counts[name], {}, None, {}
        created = np.datetime64("2023-01-01", "ms") + rng.integers(300, size=count) * 86_400_000
        for column, role, parent in COLUMN.findall(columns):
            if role == "!":
                values[column] = np.arange(1, count + 1)
                foreign_keys |= {column: parent} if parent else {}
            elif role == ">":
                values[column] = rng.integers(1, row_counts[parent] + 1, count)
                foreign_keys[column] = parent
            elif role == "@":
                values[column], time_column = created, column
            elif role == "~":
                values[column] = created + rng.integers(1, 60, count) * 86_400_000
            elif role == "=":
                values[column] = np.full(count, np.datetime64("2024-06-01", "ms"))
            else:
                values[column] = rng.integers(1, 6, count)
        tables[name], expected[name] = pl.DataFrame(values), (time_column, foreign_keys)
    return tables, expected


@pytest.mark.parametrize("name", SCHEMAS)
def test_time_columns_and_foreign_keys_are_inferred(name):
    tables, expected = generate_tables(SCHEMAS[name])
    schema = khop.inspect(khop.read(database=tables)).to_dict()
    for table, entry in schema.items():
        keys = {
            c: t if isinstance(t, str) else t["table"] for c, t in entry["foreign_keys"].items()
        }
        assert (entry["time_column"], keys) == expected[table], table


@pytest.mark.parametrize(
    ("columns", "choices"),
    [
        (
            "l_shipdate@ l_commitdate~ l_receiptdate~",
            "'l_shipdate', 'l_commitdate', 'l_receiptdate'",
        ),
        ("date@ created_at~", "'date', 'created_at'"),
    ],
)
def test_ambiguous_time_column_lists_the_choices(columns, choices):
    tables, _ = generate_tables(f"orders 9: id! lineitem 50: order_id>orders {columns}")
    with pytest.raises(khop.DataError, match=f"could be any of {choices}"):
        khop.inspect(khop.read(database=tables))
