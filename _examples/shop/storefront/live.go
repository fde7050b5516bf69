package storefront

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/pgmill/pgmill/_examples/shop/contracts"
	"github.com/pgmill/pgmill/broadcast"
	"github.com/pgmill/pgmill/service"
)

// liveFeed streams the events of all three services to a browser, whichever
// replica it is connected to. It leaves payloads out, since they are not for its eyes.
func liveFeed(svc *service.Service) http.HandlerFunc {
	topics := strings.Join([]string{
		service.Broadcast[contracts.OrderPlaced](svc),
		service.Broadcast[contracts.OrderConfirmed](svc),
		service.Broadcast[contracts.OrderCancelled](svc),
		service.Broadcast[contracts.StockReserved](svc),
		service.Broadcast[contracts.StockShort](svc),
		service.Broadcast[contracts.ShipmentBooked](svc),
		service.Broadcast[contracts.PaymentCaptured](svc),
		service.Broadcast[contracts.PaymentDeclined](svc),
	}, ",")
	return func(w http.ResponseWriter, r *http.Request) {
		events, err := svc.Broadcasts().Subscribe(r.Context(), topics)
		if err != nil {
			writeError(w, err)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		w.Header().Set("Cache-Control", "no-store")
		stream := http.NewResponseController(w)
		_ = stream.Flush() // If the browser has gone, the request's context ends the subscription.
		for msg := range events {
			if broadcast.Missed(msg) {
				fmt.Fprint(w, "event: missed\ndata:\n\n")
			} else {
				note, _ := json.Marshal(map[string]string{"name": msg.Metadata.Get("name"), "orderId": msg.Metadata.Get("aggregateId")})
				fmt.Fprintf(w, "data: %s\n\n", note)
			}
			_ = stream.Flush()
			msg.Ack()
		}
	}
}
