from django.urls import path

from shop import views

urlpatterns = [
    path("orders", views.place_order),
    path("reports", views.start_report),
    path("reports/<report_id>", views.show_report),
]
