package envelopemarshal

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Codec turns values into payloads and back. Both functions are given a pointer
// to the contract's type.
type Codec struct {
	// ContentType is written as the contentType header, and selects this codec
	// for reading. Case and parameters such as charset play no part in that.
	ContentType string
	Marshal     func(v any) ([]byte, error)
	Unmarshal   func(payload []byte, v any) error
}

var jsonCodec = Codec{ContentType: wire.JSON, Marshal: json.Marshal, Unmarshal: json.Unmarshal}

// Encode writes the contracts among registrations with codec instead of as
// JSON. Any contract is read by the codec that its message names, so
// Encode(codec) alone prepares readers for a change of format. A codec for
// application/json replaces encoding/json throughout.
func Encode(codec Codec, registrations ...Registration) Registration {
	return func(b *builder) error {
		media := mediaType(codec.ContentType)
		if media == "" || codec.Marshal == nil || codec.Unmarshal == nil {
			return failure.Config("Codec", "%.80q needs a ContentType, Marshal and Unmarshal", codec.ContentType)
		}
		if _, taken := b.codecs[media]; taken {
			return failure.Config("Codec", "%s is registered twice; list all of its contracts in one Encode", media)
		}
		b.codecs[media] = codec
		defer func(outer string) { b.media = outer }(b.media)
		b.media = media
		return b.add(registrations)
	}
}

func mediaType(contentType string) string {
	media, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(media))
}

func (m *Marshaler) codecFor(contentType string) (Codec, error) {
	if codec, ok := m.codecs[mediaType(contentType)]; ok {
		return codec, nil
	}
	if wire.IsJSON(contentType) {
		return m.codecs[wire.JSON], nil
	}
	return Codec{}, fmt.Errorf("%w %.64q; register a codec for it with Encode", ErrUnknownContentType, contentType)
}
