package destinations

import (
	"fmt"
	"time"

	"github.com/google/uuid"
)

var derivedIDs = uuid.NewSHA1(uuid.NameSpaceURL, []byte("github.com/pgmill/pgmill/outboxforwarder"))

// DerivedID is the message id of an outbox row that was inserted by hand without one.
func DerivedID(row int64, created time.Time) string {
	return uuid.NewSHA1(derivedIDs, fmt.Appendf(nil, "%d/%d", row, created.UnixMicro())).String()
}
