import java.io.File;
import java.util.HexFormat;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.message.BinaryMessageDecoder;

/** Arguments: a schema file, then messages in hex. Prints each as JSON. Fails on a wrong fingerprint. */
class ReadSingleObject {
  public static void main(String[] arguments) throws Exception {
    Schema schema = new Schema.Parser().parse(new File(arguments[0]));
    var decoder = new BinaryMessageDecoder<Object>(GenericData.get(), schema);
    for (int i = 1; i < arguments.length; i++) {
      System.out.println(decoder.decode(HexFormat.of().parseHex(arguments[i])));
    }
  }
}
